"""What the text of one episode shows: known hacks, and trouble with tools. Nothing of it is run."""
