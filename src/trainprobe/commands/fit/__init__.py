"""Will it fit, and if not, what would help?"""
