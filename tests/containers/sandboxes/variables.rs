//! A variable's value stays out of other users' sight.

use super::*;

#[on(standard, runsc)]
fn no_process_that_outlives_create_has_a_value_on_its_command_line(runtime: &Runtime) {
    let sandbox =
        runtime.sandbox("-e A=hidden --env B=hidden= -eC=hidden --env=D=hidden -e=E=hidden");
    assert_eq!(
        sandbox.sh("echo $A $B $C $D $E").ok(),
        "hidden hidden= hidden hidden hidden"
    );
    let lines = format!("{:?}", host::processes_named(&sandbox.name));
    assert!(
        lines.contains("supervisor") && !lines.contains("hidden"),
        "{lines}"
    );
}

#[on(standard)]
fn env0_takes_any_value_and_names_a_bad_entry_by_its_number(runtime: &Runtime) {
    let run = |content: &str| {
        host::write(runtime.path("variables"), content, 0o600);
        runtime
            .cmd([
                "do",
                "--env0",
                text(&runtime.path("variables")),
                "-e",
                "C=flag",
                "--",
                "sh",
                "-c",
                "echo \"[$A|$B|$C]\"",
            ])
            .run()
    };
    assert_eq!(run("A= #1\r\n=2\0B=\0C=file\0").ok(), "[ #1\r\n=2||flag]");
    for bad in ["A=1\0private\0", "A=1\0=private\0", "A=1\0B=private"] {
        assert!(
            !run(bad)
                .exits(125)
                .fails("entry 2 is not")
                .stderr
                .contains("private")
        );
    }
}
