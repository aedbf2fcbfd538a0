import re

import pytest

recommend_movies = pytest.importorskip("examples.recommend_movies", exc_type=ImportError)


@pytest.mark.examples
def test_sharded_recommender_exceeds_the_popularity_hit_rate(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["recommend_movies.py", "--steps", "300"])
    recommend_movies.main()
    model, popularity = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert model > 1.5 * popularity
