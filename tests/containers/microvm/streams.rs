//! Bulk data over the link.

use crate::support::*;

on! { [microvm]
    fn a_hundred_mebibytes_pass_through_stdin_and_stdout_unchanged(runtime) {
        let (sent, received) = (runtime.path("sent"), runtime.path("received"));
        let fill = Cmd::new("dd").args(["if=/dev/urandom", "bs=1M", "count=100", "iflag=fullblock"]);
        fill.arg(format!("of={}", sent.display())).run().exits(0);
        let redirect = format!("exec <{} >{}", sent.display(), received.display());
        let bundle = Bundle::new(["cat"]);
        runtime.run_cmd(&bundle, &[]).after(&redirect).run().ok();
        assert_eq!(received.metadata().unwrap().len(), 100 << 20);
        Cmd::new("cmp").arg(sent).arg(received).run().ok();
    }
}
