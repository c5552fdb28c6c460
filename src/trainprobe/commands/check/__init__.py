"""Will it learn, reload, resume and export?"""
