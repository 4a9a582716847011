from command_sequences import Player


def test_no_sequence_of_commands_loses_a_file_or_passes_off_a_stale_student(tmp_path):
    player = Player(tmp_path)
    for seed in range(12):
        player.play(seed)
    assert player.outcomes["refused"] > 5 and player.outcomes["equal to a fresh run"] > 5
