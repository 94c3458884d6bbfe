"""Turn a user's data file into batches, without ever holding the whole file in memory.

    lines        file.py                  decoded text
    records      objects.py, tables.py    the values of JSON, or the rows of CSV and Parquet
    examples     examples.py, fields.py   a text, a prompt with its completion, or a chat
    rows         rows.py                  token ids with their labels
    batches      batches.py               shuffled and padded tensors

reading.py chooses the reader for a file's format, and joins the first three steps.
"""
