"""The fork server, and what runs in its children.

Every child pays for what the server has loaded. So this package is imported alone, as `guest`, and uses
only the standard library and relative imports.
"""
