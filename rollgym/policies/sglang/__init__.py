"""SGLang's native /generate, with ids in and ids out."""
