"""Replay: the user's Python runs every time, and a recurring stretch of its ops runs natively."""
