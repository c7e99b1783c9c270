//! The attribute that runs one test on several targets.

use proc_macro::TokenStream;

/// Makes a test for each target, named `function::target`, out of a function that takes a `&Runtime`.
///
/// ```text
/// #[on(trusted, standard, runsc, microvm)]
/// fn the_exit_status_is_the_workloads(runtime: &Runtime) { ... }
/// ```
#[proc_macro_attribute]
pub fn on(targets: TokenStream, mut function: TokenStream) -> TokenStream {
    let words = function.clone().into_iter().map(|token| token.to_string());
    let name = words.skip_while(|word| word != "fn").nth(1);
    let name = name.expect("`on` belongs on a function");
    let test = |target: &str| {
        let target = target.trim();
        format!(
            "#[test] fn {target}() {{ crate::support::Target::named({target:?}).test(super::{name}) }}"
        )
    };
    let tests = String::from_iter(targets.to_string().split(',').map(test));
    function.extend(format!("mod {name} {{ {tests} }}").parse::<TokenStream>());
    function
}
