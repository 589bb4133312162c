"""Each row and each item of docs/guarantees.md, by its first words, with the tests that hold it."""

import re

from tests.support.programs import ROOT

TESTS = {
    "Exact": "each_kind_of_loader_is_exact_from_a_sharded_trainer a_refit_equals_a_cold_load",
    "Whole": """the_nth_call_of_each_rank_gets_the_same_answer
        a_version_is_not_served_until_the_driver_has_dropped_the_caches
        the_prefix_cache_outlives_its_version_if_the_job_asks
        no_storm_leaves_a_mixture_a_stuck_replica_or_a_needless_outage""",
    "Checked": """a_bad_version_is_refused_on_both_sides_and_the_weights_stay
        a_bit_that_flips_on_the_wire_is_pulled_again
        a_bit_that_flips_in_a_tile_which_is_not_sent_again_is_caught""",
    "Brief": """a_warm_refit_allocates_registers_captures_and_plans_nothing
        a_paused_engine_does_not_wait_for_a_rendezvous_that_has_gone""",
    "Bounded": """a_loader_that_hangs_in_its_capture_holds_no_call_past_its_deadline
        a_pause_that_hangs_ends_at_the_deadline_and_is_undone
        a_failed_install_takes_the_pod_out_and_the_status_names_it""",
    '`mode="staged"`': """a_reader_that_is_not_told_of_the_overwrite_discards_what_it_has
        an_install_that_fails_before_any_write_leaves_the_engine_in_service
        an_engine_with_part_of_a_version_stays_paused_until_one_is_whole""",
    '`mode="direct"`': """direct_mode_finds_a_lost_holder_before_it_writes
        direct_mode_does_not_retry_while_an_abandoned_read_could_land""",
    "`snapshot=False`": "lent_weights_that_change_too_early_fail_their_digests",
    "A trainer rank dies": """a_version_is_not_committed_until_every_rank_has_published_it
        a_sidecar_serves_the_last_version_of_a_rank_that_has_gone""",
    "The trainer restarts": """a_restarted_trainer_repeats_a_number_with_other_weights_and_ranks
        ranks_of_two_runs_are_never_combined""",
    "A trainer's sidecar dies": """a_reader_goes_on_from_a_replica_when_the_trainer_dies
        a_sidecar_that_restarts_is_given_the_snapshots_again""",
    "An engine restarts": "a_restarted_engine_gets_its_weights_from_its_sidecar",
    "An engine's sidecar": "a_new_sidecar_finds_its_engine_ready_though_nobody_holds_the_version",
    "A replica dies": """a_dead_and_a_stopped_replica_hold_nobody_and_sigterm_leaves_nothing
        a_replica_that_is_stuck_does_not_hold_the_one_behind_it""",
    "A replica is slow": "versions_that_come_too_fast_are_skipped_and_do_not_starve_a_replica",
    "A data link": """a_read_crosses_the_link_and_outlasts_a_pulled_cable
        a_read_goes_on_for_as_long_as_bytes_arrive
        a_holder_that_hangs_holds_up_no_read_from_the_others""",
    "A version is refused": """a_version_that_the_loader_rejects_does_not_keep_out_the_next
        a_tie_that_fails_on_one_rank_splits_only_a_direct_group_and_only_for_that_version""",
    "A step diverges": """
        a_diverged_step_is_named_in_the_log_the_status_and_a_metric_until_it_is_over
        require_finite_refuses_a_version_to_all_who_wait_and_the_next_goes_through""",
    "Ranks publish different": """engines_take_the_same_copy_where_copies_differ
        copies_that_differ_are_named_from_the_first_version_and_whenever_they_drift""",
    "A second trainer": """a_replaced_run_can_neither_publish_nor_be_waited_for
        a_launch_that_ends_before_it_has_published_blocks_nothing""",
    "A thread of": """an_agent_that_crashes_fails_its_health_check_and_tells_its_ranks
        a_rendezvous_that_crashes_fails_its_health_check_and_tells_its_callers""",
    "An install fails": "an_install_that_fails_on_one_rank_is_done_again_by_all",
    "The rendezvous is away": """revisions_keep_growing_across_a_restart_of_rendezvous_and_trainer
        a_groups_poll_waits_for_the_rendezvous_and_a_lone_ranks_does_not""",
    "The leading operator": "the_standby_takes_over_from_a_leader_that_dies",
    "The job is created again": """pods_rejoin_a_job_that_was_deleted_and_created_again
        secrets_that_were_lost_while_the_operator_was_down_are_replaced""",
    "Every operator": """a_stopped_operator_holds_up_no_deletion_and_no_pod_of_others
        a_wiped_status_or_a_deleted_job_withdraws_no_target
        a_change_during_a_fault_reaches_the_operator_and_the_agent""",
    "A bit flips on the wire": """a_bit_that_flips_on_the_wire_is_pulled_again
        a_bit_that_keeps_flipping_is_blamed_on_its_tensor_and_holder""",
    "A bit flips in staging": """a_bit_that_flips_in_staging_is_caught_and_pulled_again
        a_flipped_bit_that_nobody_can_replace_is_never_served""",
    "A holder offers other": "a_relay_that_mislabels_its_tiles_gets_none_of_them_installed",
    "A patch is damaged": "a_patch_that_goes_wrong_is_replaced_by_the_whole_tile",
    "The engine's parameters": """
        an_engine_that_was_written_behind_our_back_is_exact_after_its_next_update""",
    "The shared volume": """a_volume_that_is_too_small_is_refused_with_the_size_needed
        a_buffer_past_the_memory_limit_is_refused_with_the_size_needed""",
    "SIGTERM": """a_dead_and_a_stopped_replica_hold_nobody_and_sigterm_leaves_nothing
        a_stopped_operator_holds_up_no_deletion_and_no_pod_of_others
        a_stopped_sidecar_serves_the_last_version_until_a_replica_has_it""",
    "The store is killed": """a_kill_at_any_step_loses_at_most_the_version_being_written
        a_disk_that_fills_at_any_write_loses_only_that_version
        a_full_disk_costs_only_the_version_that_does_not_fit""",
    "A stored file": """a_damaged_file_is_named_and_costs_what_builds_on_it
        a_revision_that_is_damaged_on_the_disk_is_named_and_never_served
        an_export_overwrites_nothing_and_leaves_nothing_if_it_fails""",
    "A store that is down": "a_store_that_hangs_holds_up_neither_the_trainer_nor_the_replicas",
    "With no [store]": "a_direct_replica_does_not_begin_a_version_that_nobody_holds",
    "A bit that flips after": """
        an_engine_that_was_written_behind_our_back_is_exact_after_its_next_update""",
    "Only a parameter": """what_the_loader_casts_or_computes_takes_the_whole_path_and_says_why
        staging_that_only_the_whole_path_reads_is_verified_too""",
    "Digests have": "digests_keep_their_values sign_bits_flipped_in_pairs_and_fours_are_noticed",
    "Weight sets switch": "one_engine_is_paused_for_one_set_at_a_time",
    "Where a framework": "a_taker_gets_every_tensor_and_holds_three_batches_at_most",
    "Replicas switch": "replicas_switch_in_waves_and_stay_ready",
    "With `inFlight": "in_flight_decides_what_becomes_of_a_running_request",
    "If a group has": "a_groups_poll_waits_for_the_rendezvous_and_a_lone_ranks_does_not",
    "Without `torch": "only_a_name_keeps_a_living_rank_of_the_last_attempt_out_of_the_next",
    "A loader can depend": "a_new_receiver_follows_state_that_capture_cannot_see",
    "NIXL over TCP": "auto_takes_nixl_only_where_it_avoids_tcp",
    "A message": "a_message_that_is_too_large_is_refused",
    "Ranks of a run": "a_bad_state_is_refused_and_changes_nothing",
    "Ranks of one agent": "a_bad_state_is_refused_and_changes_nothing",
    "Tensors": "a_catalog_with_too_many_tensors_is_refused a_bad_catalog_is_refused",
    "A name": "a_bad_catalog_is_refused",
}


def test_each_guarantee_names_its_tests():
    page = (ROOT / "docs/guarantees.md").read_text().partition("## How it is tested")[0]
    claims = re.findall(r"^[|-] (.*)$(?!\n\|---)", page, re.M)
    assert not [claim for claim in claims if not claim.startswith(tuple(TESTS))]
    assert not [words for words in TESTS if not any(claim.startswith(words) for claim in claims)]


def test_the_tests_that_they_name_exist():
    source = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    named = {name for names in TESTS.values() for name in names.split()}
    assert not named - set(re.findall(r"def test_(\w+)", source))
