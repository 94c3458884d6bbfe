"""File locks and network addresses. These know nothing of pipelines, so the adapters and the command may use them."""
