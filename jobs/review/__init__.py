"""`weakshot review`: a local web app for giving verdicts. The server imports no torch.

- `server.py`, `guard.py`: the routes, and who may call them.
- `session.py`, `open_run.py`: what each route does, and the results that it does it to.
- `gallery.py`, `prepare.py`: reading the run's images and scores, and indexing an older run.
- `verdicts.py`, `history.py`: changing verdicts.csv, and undoing changes.
- `beliefs.py`: what the scores and the verdicts together say about each image.
- `search.py`, `cards.py`: choosing the images of a page, and describing them to the browser.
- `commands.py`, `exporting.py`: training again and exporting, in processes of their own.
- `app.html`, `app.css`, `app.js`, `panels.js`: the page. It takes its marking from `jobs/report`.
"""
