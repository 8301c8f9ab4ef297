"""Keys and passwords: how they are recognised, and how they are kept out of all that is stored or shown."""
