"""Keep the model's state other than its weights (buffers, attributes and generators) right across ranks."""
