"""How fast and how large is this device?"""
