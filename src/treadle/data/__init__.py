"""From files to records, to tokens, to rows, to the batch of each step."""
