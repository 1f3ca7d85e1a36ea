"""Which tests `make test` leaves to `make test-more` or `make test-all`, and which compile without optimising."""

import re

# Costly tests, each with a pattern for its cases. Most are further members of a check that `make test` also runs.
THOROUGH = {
    "test_within_twice_autocast": "alexnet_tv|convnext|efficientnet|v3_large|resnet50|vgg11]|vit_compact",
    "test_stages_loss_and_gradients": "convnext_atto|efficientnet|v3_large|resnet18|resnet50",
    "test_twenty_steps": "efficientnet|v3_large|resnet50|alexnet_tv|vgg11_bn-Adam|vit_compact|vgg11-",
    "test_gradients_through_running_statistics": "resnet18",
    "test_stages_logits_and_weights": "alexnet_tv|v3_large|vgg16",
    "test_full_size_logits": "vgg16|alexnet|v3_large|resnet50",
    "test_training_in_float64": "alexnet|convnext|resnet50",
    "test_flax_draws_as_the_reference_does": "convnext|efficientnet|alexnet_tv|vgg11]",
    "test_the_reference_draws_as_torchvision_does": "vgg|alexnet",
    "test_options_stages_counts_and_flops": r"efficientnet_b[1-4]|_(small|base|large)]$|resnet1\d\d|_l1[46]",
    "test_training_that_magnifies_rounding_is_no_mismatch": "",
    "test_torchvision_against_our_model": "",
    "test_the_gradient_of_any_subset_of_weights_is_the_plain_twins": "alexnet|resnet50|vit_ti16",
    "test_gradients_of_the_layers_that_fine_tuning_picks": "resnet50",
    "test_per_example_gradients_add_up_to_the_batch_gradient": "resnet18",
    "test_rematerialisation_changes_no_gradient": "resnet18",
    "test_the_gpu_path_computes_the_same_and_lowers_for_cuda": "resnet18",
    "test_what_a_family_would_train_or_resize_differently_is_ported": "lambda",
    "test_the_check_holds_where_the_caller_records_no_gradients": "no_grad]",
    "test_a_module_that_no_family_computes_is_ported_unless_one_is_named": "resnet50",
    "test_a_family_that_would_train_otherwise_is_taken_only_on_request": "build0",
    "test_definitions_that_people_copy": "beheaded|resnet|vgg",
    "test_a_transformer_that_computes_only_its_last_class_token_can_be_frozen_there": "None",
    "test_fine_tuning_makes_a_head_and_holds_frozen_stages": "settings0",
    "test_printed_source_computes_what_the_module_does_and_passes_ruff": "swin",
    "test_any_of_torchvisions_classifiers_is_ported": "",
    "test_dinov2_takes_any_size_as_transformers_does": "Registers",
    "test_the_vit_script_on_files_in_the_format_of_stl10": "stl10]",
    "test_the_alexnet_script": "",
    "test_the_vgg_script_with_an_exact_resize_and_the_datas_statistics": "",
    "test_features_computed_once_give_the_same_run": "resnet18",
    "test_killed_before_the_first_checkpoint_and_during_a_later_one": "",
    "test_killed_at_random_moments": "",
    "test_two_devices_and_a_resumed_run_give_the_same_weights": "",
    "test_the_hand_over_with_the_real_weights": "",
    "test_probabilities_from_the_image_file_on": "vit-base|vgg16|resnet50|convnext",
    "test_logits": "vgg16|resnet50|efficientnet",
    "test_vgg16_goes_back_to_timm_and_torchvision": "",
    "test_converting_vgg16_takes_under_three_times_its_size": "torch",
    "test_a_live_torchvision_module_becomes_the_hand_written_model": "build2",
    "test_the_catalogue": "",
    "test_the_training_page": "",
    "test_interruptions_change_nothing": "plateau",
    "test_a_model_tuned_on_small_images_answers_alike_in_timm": "",
}
# Tests of ten seconds or so, which `make test-more` runs.
LENGTHY = {
    "test_with_no_flags_lenet_learns_the_digits": "",
    "test_four_devices_match_one_and_resume_on_one": "",
    "test_signals_save_and_a_second_run_is_kept_out": "",
    "test_a_full_disk_loses_nothing": "",
    "test_the_classic_workflows": "",
    "test_the_backbone": "",
    "test_the_ported_backbone": "",
    "test_nnx": "",
    "test_the_models_page": "",
    "test_the_photographs_page": "",
    "test_without_a_card_it_fails": "",
    "test_small_grey_images_keep_lenet": "",
    "test_steps_that_harm_a_fitted_head_are_not_kept": "",
    "test_a_checkpoint_resumes_without_the_source_and_a_run_never_replaces_its_source": "",
    "test_a_classifier_is_trained_from_its_weights_and_stays_usable": "",
    "test_a_damaged_checkpoint_is_never_used": "",
    "test_a_run_gives_the_same_weights_from_python_and_from_new_or_kept_traces": "",
    "test_a_head_of_several_layers_makes_way_for_a_new_one": "",
    "test_a_port_is_summarised_explained_exported_and_compared": "",
    "test_the_check_holds_where_the_caller_records_no_gradients": "inference_mode",
    "test_any_timm_architecture_is_ported_and_goes_back": "",
    "test_a_transformers_backbone_is_ported_under_a_new_head": "",
    "test_a_live_torchvision_module_becomes_the_hand_written_model": "small_efficientnet",
    "test_a_cut_download_and_a_wrong_checksum_leave_nothing_in_the_way": "",
    "test_within_twice_autocast": "v3_small",
    "test_planted_fault": "wrong_momentum",
    "test_a_large_model_leaves_the_steps_to_a_narrow_member": "",
}
# These run as users run them: they judge the compiled code itself, or compare it with another process's.
OPTIMISED = r"test_full_size\.py|test_lowerings\.py|test_processes\.py|test_format_1\.py|test_resume\.py|test_gpu\.py"


def is_among(tier, name):
    function = name.partition("[")[0]
    return function in tier and bool(re.search(tier[function], name.removeprefix(function)))
