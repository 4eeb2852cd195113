"""Where bytes are kept: the Hub, buckets, the cache, and files that are written safely."""
