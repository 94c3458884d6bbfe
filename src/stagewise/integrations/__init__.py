"""Other libraries' training loops on a pipeline. docs/trainers.md is the manual, and docs/architecture.md the design.

The loop runs unchanged in the user's process, with the model and the optimizer that it has made. The files here move
their work to a pipeline, and the folders adapt that to each library:

    window.py     queues the accumulation batches, and gives the loop losses whose backward commits the gradients
    host.py       runs a method of the trainer, such as `compute_loss`, in the workers, and brings back its effects
    stand_in.py   is the workers' side of that, and `packing.py` and `residents.py` carry the values
    model.py      keeps the loop's model in step with a pipeline, helped by `weights.py` and `optimizer.py`
    job.py        shows each process of a job only its replicas
"""
