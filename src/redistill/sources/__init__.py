"""Where labelled images come from.

`split.Split` turns a recipe's `data` keys into a `source.Source` for training and one for validation.

- Finding a data set: `registry` by its name; `locations` by its path, with `layout`, `shards`, `archives`, `hub`
  and `cards`.
- Reading it: `folder` and `listing`; `table_sources`, with `tables`, `cells` and `table_paths`; `packed`, with
  `webdataset` and `arrow`; `arrays` (npz); and `foreign` (a user's own data set).
- Holding images out: `holdout`, and `groups`, with `group_columns` and `near_copies`.
- Shared: `labels` (values to classes), `decode` (bytes to pixels) and `cache`.
"""
