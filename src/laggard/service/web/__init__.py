"""One set of views, served live by `serve` and written as one file by `report`.

A view is a function from stored results to HTML, with an address such as `job?name=llm&attempt=0`. The page's
script only shows the view that its address names, and draws the charts in it.
"""
