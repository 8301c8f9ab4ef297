"""One module for each API's wire format, translating to and from the neutral request and reply."""
