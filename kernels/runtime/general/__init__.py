"""Recordings that serve shapes never seen, such as the row counts of batches of text.

The launcher runs once more, launching nothing, with a `Size` for each number that has been seen to change. Its
arithmetic on those is written into the recording, and each decision that it takes by them into the guard.
"""
