"""The live page: `questions.py` asks the models, and `app.py` answers the browser."""
