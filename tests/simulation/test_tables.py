import pytest

from placerd.core.errors import PlacerdError
from placerd.simulation.tables import choose_table, read_table
from tests.support.split_tables import HEADER, true_fps, write_table


@pytest.mark.parametrize("serial_ratio", [0.0, 0.4, 1.0])
def test_rows_from_a_fast_link_predict_a_slow_one(tmp_path, serial_ratio):
    table = read_table(write_table(tmp_path / "t.csv", serial_ratio=serial_ratio))["net"]
    for estimate in table.estimates(5):
        assert estimate.fps == pytest.approx(true_fps(estimate.split, 5, serial_ratio), rel=0.01)


def test_a_table_saved_by_a_german_spreadsheet_reads_the_same(tmp_path):
    clean = write_table(tmp_path / "clean.csv")
    saved = tmp_path / "saved.csv"
    text = clean.read_text().replace(",", ";").replace(".", ",").replace("\n", ";note\r\n")
    saved.write_bytes(text.encode("utf-8-sig"))
    assert read_table(saved)["net"].rows == read_table(clean)["net"].rows


def test_the_profile_is_for_one_frame(tmp_path):
    profile = read_table(write_table(tmp_path / "t.csv"))["net"].profile()
    assert [block.time_ms for block in profile.blocks] == pytest.approx([50, 50, 37.5, 50, 12.5])
    assert profile.blocks[1].output_bytes == 375_000


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("0,net,1,5,1,1,1,9", "bandwidth_mbps cannot be 0"),
        ("5,net,1,5,-1,1,1,9", "part1_inference_time_s cannot be -1"),
        ("5,net,1.5,5,1,1,1,9", "split_index must be a whole number"),
        ("5,net,1,5,0,0,1,9", "neither part"),
    ],
)
def test_an_impossible_row_is_refused_by_its_line(tmp_path, row, cause):
    path = tmp_path / "t.csv"
    path.write_text(f"{HEADER}\n{row}\n")
    with pytest.raises(PlacerdError, match=f"line 2: {cause}"):
        read_table(path)


def test_a_model_is_chosen_by_name_in_any_case(tmp_path):
    tables = read_table(write_table(tmp_path / "t.csv", models=("net", "vgg")))
    assert choose_table(tables, "VGG").name == "vgg"
    for name in (None, "other"):
        with pytest.raises(PlacerdError, match="the table has net, vgg"):
            choose_table(tables, name)
