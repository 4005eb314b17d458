"""The tests that Windows skips, because they are about POSIX itself. `test_windows.py` has its own rules.

Each reason lists patterns for "file::test[parameters]", without either's leading "test_".
"""

import fnmatch
import re

REASONS = {
    "forks": [
        "concurrency::a_child_*",
        "crashes::kill_9_*",
        "inputs::*fork*",
        "inputs::a_laz_is_decompressed_in_parallel_*[[]if os.fork*",
        "nearest::a_forked_child_*",
    ],
    "sends POSIX signals to a process": [
        "cli_process::a_signal_stops_*",
        "crashes::ctrl_c_stops_a_build_*",
        "nearest::an_interrupt_stops_a_long_query_*",
        "outputs::a_hangup_*",
        "source_writers::a_kill_leaves_nothing_*",
        "outputs::a_kill_leaves_*",
    ],
    "runs the examples in bash": ["docs::the_examples_run_as_shown", "docs::a_wrong_example_is_caught"],
    "needs JITLink, which llvmlite has only there": ["targets::arm_gets_the_linker_*"],
    "needs a pseudo-terminal": ["cli_process::a_terminal_*"],
    "sets a limit with setrlimit": [
        "crashes::a_file_size_limit_*",
        "outputs::a_full_disk_*",
        "resources::more_results_*",
    ],
    "is about Linux's control groups or /proc": [
        "containers::*",
        "resources::a_small_segment_*",
        "resources::a_file_is_unmapped_*",
        "resources::running_out_of_room_*",
        "resources::opening_a_file_again_*",
    ],
    "counts descriptors": ["changes::no_descriptor_outlives_*", "changes::many_unmerged_commits_hold_*"],
    "makes a symbolic link, which Wine can't, and Windows only with a privilege": [
        "build::a_rewrite_keeps_symbolic_links_*",
        "build::a_path_means_what_it_means_*",
        "cli::bad_input_*[[]export cloud.h5 -o link.csv*",
        "concurrency::a_second_writer_times_out_even_through_a_link_*",
        "install::only_our_own_long_unused_folders_*",
    ],
    "makes a named pipe": ["damage::what_is_not_a_file_is_refused"],
    "is about modes, owners or POSIX ACLs": [
        "gis_writers::a_geopackage_is_as_private_*",
        "outputs::*private*",
        "systems::an_index_made_from_a_private_one_*",
        "outputs::*acl*",
        "locks::a_lock_file_that_the_writer_may_not_open_*",
    ],
    "is about flock, or Linux's locks beside it": [
        "locks::a_callers_own_lock_file_*",
        "locks::h5py_may_read_during_a_change_*",
        "locks::an_h5py_reader_holds_up_no_change",
    ],
    "replaces, removes or truncates a file that is mapped": [
        "changes::unmerged_commits_leave_a_file_in_proportion_*",
        "updates::dropped_deleted_and_replaced_text_*[[]save]",
        "concurrency::a_file_moved_into_place_*",
        "concurrency::verify_checks_its_own_snapshot_*[[]junk]",
        "concurrency::verify_checks_its_own_snapshot_*[[]unlink]",
    ],
    "follows POSIX's renames and syncs of folders": [
        "crashes::a_power_cut_*",
        "crashes::an_append_makes_sure_of_a_rename_*",
        "outputs::a_run_leaves_alone_the_draft_*",
    ],
}


def matches(pattern, file, test):
    name = f"{file.removeprefix('test_')}::{test.removeprefix('test_')}"
    return any(fnmatch.fnmatchcase(form, pattern) for form in (name, re.sub(r"\[.*", "", name)))


def reason_for(file, test):
    return next((why for why, patterns in REASONS.items() if any(matches(own, file, test) for own in patterns)), None)
