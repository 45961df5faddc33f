"""All that knows Jinja. It is slow to import, so only a chat or a template imports it."""
