"""Which precision and backend settings are fastest?"""
