//! Seeded property tests of the decision.

use proptest::prelude::*;
use proptest::sample::subsequence;
use proptest::test_runner::{Config, RngSeed};

use super::samples::{RULES, is_within, ranges, rules};
use super::*;

prop_compose! {
    fn egress()(
        lists in prop::collection::vec(rules(), 0..3),
        deny in subsequence(RULES, 0..2),
        range in prop::option::of(ranges()),
    ) -> Egress {
        Egress {
            lists: Vec::from_iter(lists.into_iter().map(|it| list(it).unwrap())),
            deny: list(deny).unwrap(),
            private_ranges: Vec::from_iter(range.map(|it| it.parse().unwrap())),
        }
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 2000,
        max_global_rejects: 50_000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn rules_that_cover_others_allow_all_that_those_do(wide in egress(), narrow in egress()) {
        prop_assert!(wide.covers(&wide));
        prop_assume!(wide.covers(&narrow));
        prop_assert!(is_within(&narrow, &wide));
    }
}
