"""What is the largest batch that fits?"""
