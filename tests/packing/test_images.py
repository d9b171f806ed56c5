"""Which rank encodes which image."""

from hypothesis import given
from hypothesis import strategies as st

from nemo_rl.base.image import Image, ImageInput
from nemo_rl.packing.images import plan_images


def image(name, patches=4):
    return ImageInput(Image(str(name), (1, 1)), placeholder_id=9, placeholders=1, patches=patches)


def encoded(work):
    return [[image.digest for image in of_rank.encodes] for of_rank in work]


@given(st.lists(st.lists(st.integers(1, 12)), min_size=1, max_size=5))
def test_each_image_is_encoded_once_and_reaches_the_ranks_that_need_it(numbers_by_rank):
    needed = [[image(number, patches=number) for number in numbers] for numbers in numbers_by_rank]
    work = plan_images(needed, cached_on={})
    assert sorted(sum(encoded(work), [])) == sorted({each.digest for images in needed for each in images})  # noqa: RUF017
    for rank, of_rank in enumerate(work):
        assert set(needed[rank]) <= set(of_rank.encodes).union(*of_rank.receives)
        assert of_rank.receives == [other.sends[rank] for other in work]
        assert set().union(*of_rank.sends) <= set(of_rank.encodes)
        assert of_rank.has_transfers == any(images for other in work for images in other.sends)
    loads = [sum(each.patches for each in of_rank.encodes) for of_rank in work]
    assert max(loads) - min(loads) <= 12


def test_a_rank_without_images_shares_the_towers_work_by_its_cost():
    needed = [[image("large", patches=12), image("a"), image("b"), image("c")], []]
    assert encoded(plan_images(needed, cached_on={})) == [["large"], ["a", "b", "c"]]


def test_nothing_is_sent_when_each_rank_has_its_own_images():
    assert not plan_images([[image("a")], [image("b")]], cached_on={})[0].has_transfers


def test_known_features_cost_nothing_and_stay_where_they_are():
    needed = [[image("kept", patches=99), image("sampled", patches=99), image("new")], []]
    assert encoded(plan_images(needed, {"kept": 1}, already_encoded={"sampled"})) == [["sampled", "new"], ["kept"]]
