"""What the policies for servers of tokens share: retries, affinity, aborts and start-up checks."""
