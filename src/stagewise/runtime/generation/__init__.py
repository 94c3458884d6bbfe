"""`pipe.generate`: every rank runs the model's own `generate`, once for each group of prompts."""
