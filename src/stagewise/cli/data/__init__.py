"""From a user's file to batches, never holding it whole: lines, then records, examples, rows of tokens and batches."""
