"""The job behind `draftline batch`: a line of JSON for each record of a prompt file, in order.

A line depends only on the model, the settings, its record and that record's number. So a job
that is resumed, or spread over replicas, writes the same file.
"""
