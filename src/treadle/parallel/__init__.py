"""Where a run happens: ranks, microbatches and shards. None of it changes the result beyond rounding."""
