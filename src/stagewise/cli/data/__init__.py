"""Turn a user's data into batches, without ever holding all of it in memory.

    sources      sources.py, data_sets.py          the files or the data set that DATA names
    lines        file.py                           decoded text
    records      objects.py, tables.py             the values of JSON, or the rows of CSV and Parquet
    examples     examples.py, chats.py, fields.py  a text, a prompt with its completion, or a chat
    rows         rows.py, template.py              token ids with their labels
    batches      batches.py, packing.py            shuffled and padded tensors, which a step deals into microbatches

reading.py joins the first four steps.
"""
