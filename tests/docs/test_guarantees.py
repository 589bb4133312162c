"""Each row and each item of docs/guarantees.md, by its first words, with the tests that hold it."""

import re

from tests.support.programs import ROOT

TESTS = {
    "Exact": """each_kind_of_loader_is_exact_from_a_sharded_trainer a_refit_equals_a_cold_load
        a_tensor_that_a_loader_assigns_gets_its_values_at_the_old_address
        what_a_post_load_step_moves_is_found_where_a_graph_would_read_it
        an_install_whose_tensors_cannot_be_put_back_has_failed
        weights_that_deepgemm_requantises_stay_where_a_graph_reads_them""",
    "Complete": """tensors_with_no_place_are_refused_until_they_are_ignored
        what_a_loader_skips_is_refused_until_it_is_ignored
        a_bias_that_the_loader_skips_is_refused_with_no_pause_but_not_in_a_draft
        a_persistent_buffer_with_no_source_is_refused_until_it_is_frozen
        codes_are_refused_while_scales_outside_the_parameters_would_stay
        a_weight_that_is_unfrozen_later_arrives_also_after_it_is_frozen_again""",
    "The same model": """
        another_rope_is_refused_before_any_write_and_the_error_names_a_way_through
        a_config_that_the_trainer_changes_is_read_again
        a_plugin_refuses_a_model_or_an_adapter_of_another_config
        an_adapter_on_another_base_is_refused_and_then_served_once_that_base_has_come
        an_adapter_whose_base_is_replaced_is_withdrawn_until_the_two_fit_again
        the_served_adapter_is_withdrawn_though_a_staged_one_fits_the_new_base
        an_adapter_that_another_rank_has_withdrawn_is_withdrawn_on_all
        only_the_requests_for_a_withdrawn_adapter_are_ended
        a_model_whose_base_is_replaced_under_its_adapter_raises_until_the_adapter_follows
        another_checkpoint_is_refused_before_any_write_and_the_error_names_a_way_through""",
    "Whole": """the_mesh_says_which_ranks_are_a_replica
        a_rank_that_takes_a_part_must_say_who_serves_with_it
        the_nth_call_of_each_rank_gets_the_same_answer
        a_version_is_not_served_until_the_driver_has_dropped_the_caches
        the_prefix_cache_outlives_its_version_if_the_job_asks
        a_connector_that_no_key_reaches_is_refused_by_name
        with_a_storage_every_install_retracts_and_keys_the_requests
        vllm_is_paused_updated_labelled_and_resumed sglang_is_paused_updated_labelled_and_resumed
        no_storm_leaves_a_mixture_a_stuck_replica_or_a_needless_outage""",
    "Checked": """a_loader_that_tells_placeholders_apart_fails_one_install_and_is_then_exact
        a_bad_version_is_refused_on_both_sides_and_the_weights_stay
        a_bit_that_flips_on_the_wire_is_pulled_again
        a_bit_that_flips_in_a_tile_which_is_not_sent_again_is_caught""",
    "Brief": """a_warm_refit_allocates_registers_captures_and_plans_nothing
        a_paused_engine_does_not_wait_for_a_rendezvous_that_has_gone""",
    "Bounded": """a_loader_that_hangs_in_its_capture_holds_no_call_past_its_deadline
        a_pause_that_hangs_ends_at_the_deadline_and_is_undone
        a_failed_install_takes_the_pod_out_and_the_status_names_it""",
    '`mode="staged"`': """a_reader_that_is_not_told_of_the_overwrite_discards_what_it_has
        an_install_that_fails_before_any_write_leaves_the_engine_in_service
        every_way_into_the_model_raises_until_an_install_succeeds
        a_rank_that_its_group_has_left_behind_raises
        an_engine_must_not_serve_on_dummy_or_discarded_weights
        no_request_is_computed_once_any_worker_must_not_serve
        on_dummy_weights_it_is_healthy_and_refuses_requests_until_its_first_version""",
    '`mode="direct"`': """direct_mode_finds_a_lost_holder_before_it_writes
        direct_mode_does_not_retry_while_an_abandoned_read_could_land""",
    "`snapshot=False`": "lent_weights_that_change_too_early_fail_their_digests",
    "A trainer rank dies": """a_version_is_not_committed_until_every_rank_has_published_it
        a_sidecar_serves_the_last_version_of_a_rank_that_has_gone""",
    "The trainer restarts": """a_restarted_trainer_repeats_a_number_with_other_weights_and_ranks
        a_trainer_restarts_with_no_argument_while_its_old_sidecar_has_its_snapshots
        a_restart_waits_out_a_lost_node_whose_trainer_is_told_if_it_comes_back
        a_trainer_whose_pod_is_being_deleted_keeps_no_replacement_out
        what_a_late_store_brings_goes_before_what_the_job_has_committed
        two_launches_under_one_name_are_told_apart ranks_of_two_runs_are_never_combined""",
    "A publish fails": "a_version_that_fails_on_one_rank_is_not_completed_by_its_second_try",
    "With `optimizer=`": """a_load_waits an_offload_that_frees_a_storage_waits
        another_write_refuses_the_version_and_the_next_call_says_so_once
        a_write_that_is_still_under_way_when_the_pass_ends_refuses_it_too""",
    "A trainer ends": """close_waits_for_a_replica_that_is_pulling close_waits_for_the_store
        close_raises_the_last_versions_refusal_unless_a_call_has
        a_program_that_ends_with_no_close_waits_too""",
    "A trainer's sidecar dies": """a_reader_goes_on_from_a_replica_when_the_trainer_dies
        a_sidecar_that_restarts_is_given_the_snapshots_again""",
    "An engine restarts": "a_restarted_engine_gets_its_weights_from_its_sidecar",
    "An engine's sidecar": "a_new_sidecar_finds_its_engine_ready_though_nobody_holds_the_version",
    "A replica dies": """a_replica_that_is_cut_off_leaves_service_when_the_job_moves_on
        a_replica_stays_in_service_while_new_credentials_may_be_on_their_way
        a_dead_and_a_stopped_replica_hold_nobody_and_sigterm_leaves_nothing
        a_replica_that_is_stuck_does_not_hold_the_one_behind_it""",
    "A replica is slow": "versions_that_come_too_fast_are_skipped_and_do_not_starve_a_replica",
    "A data link": """a_read_crosses_the_link_and_outlasts_a_pulled_cable
        a_read_goes_on_for_as_long_as_bytes_arrive
        a_holder_that_hangs_holds_up_no_read_from_the_others""",
    "A version is refused": """a_version_that_the_loader_rejects_does_not_keep_out_the_next
        a_tie_that_fails_on_one_rank_splits_only_a_direct_group_and_only_for_that_version""",
    "A step diverges": """a_step_that_diverges_beside_a_mask_is_refused_and_the_engine_serves_on
        a_cast_that_overflows_is_refused_and_the_tensor_can_go_uncast
        a_diverged_checkpoint_is_pushed_only_on_request""",
    "An engine holds a tensor": """
        an_engine_that_joins_after_the_next_step_still_gets_the_first_version_exactly
        a_version_that_cannot_be_made_again_is_refused_and_the_next_is_exact""",
    "Ranks publish different": """
        a_version_whose_copies_differ_is_refused_and_the_next_is_tried_afresh
        buffers_that_differ_all_come_from_the_lowest_rank""",
    "A second trainer": """a_second_trainer_is_refused_and_both_ways_out_work
        nor_does_a_stored_run_win_under_a_restarted_rendezvous""",
    "A push does not": "a_push_that_an_engine_refuses_changes_nothing",
    "A weight set is removed": """those_who_were_away_bring_no_removed_adapter_back
        a_run_that_was_replaced_while_it_was_away_brings_no_removed_adapter_back
        stores_that_were_away_at_a_removal_catch_up""",
    "A thread of": """an_agent_that_crashes_fails_its_health_check_and_tells_its_ranks
        a_rendezvous_that_crashes_fails_its_health_check_and_tells_its_callers""",
    "An install fails": """an_install_that_fails_on_one_rank_is_done_again_by_all
        a_rank_that_wrote_nothing_refuses_while_another_is_half_written
        data_parallel_engines_that_share_experts_all_answer_for_an_install
        a_new_sidecar_leaves_a_half_written_engine_paused_whatever_its_error_says""",
    "An engine is away": """a_sync_waits_for_every_replica_and_names_one_that_stays_behind
        a_sync_waits_for_a_server_that_is_away""",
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
    "A patch is damaged": """a_patch_that_goes_wrong_is_replaced_by_the_whole_tile
        a_patch_that_is_damaged_on_its_way_is_found_before_the_pause
        a_patch_that_the_trainer_has_made_wrong_is_found_by_the_install""",
    "The engine's parameters": """
        an_engine_that_was_written_behind_our_back_is_exact_after_its_next_update""",
    "The shared volume": """a_volume_that_is_too_small_is_refused_with_the_size_needed
        a_buffer_past_the_memory_limit_is_refused_with_the_size_needed""",
    "A job runs for long": """no_message_that_lives_on_grows_with_each_version
        a_ranks_state_does_not_grow_with_the_versions
        a_revision_interns_no_name_which_python_would_keep_for_good""",
    "A bucket is slow": """a_bucket_that_fails_stops_no_local_refit_and_all_catch_up_after_it
        damage_is_never_served_and_a_follower_catches_up_by_itself""",
    "A second store": """a_second_writer_is_refused_until_the_first_has_let_go_or_fallen_silent
        a_folder_has_one_writer_and_a_known_format""",
    "A store is given": "another_jobs_folder_is_left_alone_until_a_user_hands_it_over",
    "SIGTERM": """a_store_that_is_stopped_first_takes_the_newest_version
        sigterm_ends_a_trainer_once_its_last_version_has_been_taken
        sigterm_is_put_off_past_a_wait_until_the_store_has_the_version
        a_store_that_stops_without_the_newest_version_says_so
        the_command_exits_with_1_if_it_stops_without_the_newest_version
        a_stopped_agent_waits_for_live_replicas_with_no_option
        a_dead_and_a_stopped_replica_hold_nobody_and_sigterm_leaves_nothing
        a_stopped_operator_holds_up_no_deletion_and_no_pod_of_others
        a_stopped_sidecar_serves_the_last_version_until_a_replica_has_it""",
    "The store is killed": """a_kill_at_any_step_loses_at_most_the_version_being_written
        no_file_takes_its_name_while_a_power_cut_could_still_undo_a_write
        a_disk_that_fills_at_any_write_loses_only_that_version
        a_full_disk_costs_only_the_version_that_does_not_fit""",
    "A stored file": """a_damaged_pin_is_never_deleted_and_a_backup_brings_it_back
        a_pinned_revision_that_cannot_be_read_for_a_while_is_served_afterwards
        a_file_that_cannot_be_read_at_the_start_is_tried_again
        a_damaged_file_is_named_and_costs_what_builds_on_it
        a_revision_that_is_damaged_on_the_disk_is_named_and_never_served
        an_export_overwrites_nothing_and_leaves_nothing_if_it_fails""",
    "A store that is down": "a_store_that_hangs_holds_up_neither_the_trainer_nor_the_replicas",
    "With no [store]": "a_direct_replica_does_not_begin_a_version_that_nobody_holds",
    "Faults of the hardware": """
        an_engine_that_was_written_behind_our_back_is_exact_after_its_next_update
        what_the_loader_casts_or_computes_takes_the_whole_path_and_says_why
        staging_that_only_the_whole_path_reads_is_verified_too""",
    "Digests have": "digests_keep_their_values sign_bits_flipped_in_pairs_and_fours_are_noticed",
    "Weight sets switch": "a_step_pauses_the_engine_once_and_the_base_goes_first",
    "An adapter's base": """a_base_that_changes_between_two_versions_is_noticed
        a_pushed_adapter_is_held_to_the_base_that_its_file_names
        an_adapters_bare_tensors_are_held_to_the_base_that_its_config_names""",
    "Jobs with no name": "a_fleet_starts_from_the_store_alone_and_a_pin_reaches_any_revision",
    "Where verl": "a_taker_gets_every_tensor_and_holds_three_batches_at_most",
    "Replicas switch": "replicas_switch_in_waves_and_stay_ready",
    "With `inFlight": """in_flight_decides_what_becomes_of_a_running_request
        only_requests_that_continue_use_an_older_versions_kv""",
    "If a group has": "a_groups_poll_waits_for_the_rendezvous_and_a_lone_ranks_does_not",
    "Outside `torch": "only_a_name_keeps_a_living_rank_of_the_last_attempt_out_of_the_next",
    "A loader can depend": "the_self_check_finds_state_that_capture_cannot_see",
    "A CUDA graph": "every_way_into_the_model_raises_until_an_install_succeeds",
    "NIXL over TCP": "auto_takes_nixl_only_where_it_avoids_tcp",
    "A message": "a_message_that_is_too_large_is_refused",
    "Ranks of a run": "a_bad_state_is_refused_and_changes_nothing",
    "Ranks of one agent": "a_bad_state_is_refused_and_changes_nothing",
    "Tensors": "a_catalog_with_too_many_tensors_is_refused a_bad_catalog_is_refused",
    "A name": "a_bad_catalog_is_refused",
    "Weight sets in use": "neither_questions_nor_a_set_too_many_stop_a_pod",
    "A spec's file": "a_small_spec_that_stands_for_a_huge_one_is_refused",
    "An address's file": "an_address_file_with_no_end_is_refused_by_name",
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
