//! No secret's value reaches a workload or a stored file by way of a pool.

use super::*;

const VALUE: &str = "sk-Canary-3Hq8Zt5Wd1Lx7Rb4Nc9Vy2Km6Fs0";
const SECRET: &str = "secrets = ['KEY@api.example.com']";

/// Runs the binary where it has a network, with the value in `KEY`. The pool `warm` is drained on drop.
struct Caller<'a>(&'a Runtime, Internet);

impl Caller<'_> {
    fn run(&self, words: &str) -> Output {
        let stockade = self.0.called("stockade").args(words.split(' '));
        self.1.network.inside(stockade).env("KEY", VALUE).run()
    }

    #[track_caller]
    fn assert_not_stored(&self) {
        let search = Cmd::new("grep").args(["-rlsD", "skip", VALUE]);
        assert_eq!(search.arg(self.0.root()).run().stdout, "");
    }

    /// Claims with these options, and returns the environment that a command gets.
    #[track_caller]
    fn claim(&self, options: &str) -> String {
        let stockade = self.1.network.inside(self.0.called("stockade"));
        let options = format!("--from-pool warm {options}");
        let sandbox = Sandbox::create(stockade.env("KEY", VALUE), self.0.new_id(), &options);
        let env = sandbox.sh("env").ok();
        assert!(!env.contains(VALUE), "{env}");
        self.assert_not_stored();
        env
    }
}

impl Drop for Caller<'_> {
    fn drop(&mut self) {
        self.run("pool drain warm");
        poll(|| host::entries(&self.0.root()).is_empty().then_some(()));
    }
}

#[on(runsc)]
fn a_claim_that_names_a_lower_tier_keeps_that_tiers_secret(runtime: &Runtime) {
    let caller = Caller(runtime, Internet::new());
    runtime.policy(&format!("[tiers.standard]\n{SECRET}"));
    caller
        .run("pool fill warm --size 1 --tier untrusted --allow api.example.com")
        .ok();
    host::write(
        runtime.path("env"),
        format!("KEY={VALUE}\nCOPY=a{VALUE}"),
        0o600,
    );
    for options in [
        "-e KEY".into(),
        format!("--env-file {}", text(&runtime.path("env"))),
    ] {
        assert_contains(
            &caller.claim(&format!("--tier standard {options}")),
            "KEY=stockade_",
        );
    }
}

#[on(standard)]
fn a_pool_stores_no_secret_of_any_table(runtime: &Runtime) {
    let caller = Caller(runtime, Internet::new());
    runtime.policy(&format!("[profiles.agent]\ntier = 'standard'\n{SECRET}"));
    caller
        .run("pool fill warm --size 1 -e KEY")
        .fails("takes no secret");
    caller.assert_not_stored();
}

#[on(standard)]
fn a_pool_whose_variable_has_become_a_secret_is_not_claimed(runtime: &Runtime) {
    let caller = Caller(runtime, Internet::new());
    caller
        .run("pool fill warm --size 1 --allow api.example.com -e KEY")
        .ok();
    assert_eq!(
        caller.run("do --from-pool warm -- printenv KEY").ok(),
        VALUE
    );
    runtime.tier_policy(SECRET);
    caller
        .run("do --from-pool warm -- true")
        .fails("Fill warm without it");
    caller
        .run("pool fill warm --size 1 --allow api.example.com")
        .ok();
    assert_contains(&caller.claim("-e KEY"), "KEY=stockade_");
}

#[on(standard)]
fn a_secret_that_a_later_option_empties_is_not_stored(runtime: &Runtime) {
    let caller = Caller(runtime, Internet::new());
    runtime.tier_policy(SECRET);
    caller
        .run("pool fill warm --size 0 --allow api.example.com")
        .ok();
    assert!(
        caller
            .claim("-e KEY -e KEY=")
            .lines()
            .any(|it| it == "KEY=")
    );
}
