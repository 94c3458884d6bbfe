"""`python -m stagewise`, which is also the form that torchrun takes."""

from stagewise.cli.app import main

if __name__ == "__main__":
    main()
