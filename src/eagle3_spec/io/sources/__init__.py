"""Where the files come from: a local folder, memory or the Hub."""
