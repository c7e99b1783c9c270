//! One line on a terminal that says how far unpacking has got.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use base::text::printable;

const PERIOD: Duration = Duration::from_millis(100);

/// The line is cleared when this is dropped.
pub struct Progress {
    is_shown: bool,
    due: Instant,
}

impl Default for Progress {
    fn default() -> Self {
        Self {
            is_shown: io::stderr().is_terminal(),
            due: Instant::now(),
        }
    }
}

impl Progress {
    pub fn show(&mut self, text: std::fmt::Arguments) {
        if self.is_shown && self.due <= Instant::now() {
            self.due = Instant::now() + PERIOD;
            let _ = write!(io::stderr(), "\r\x1b[K{}", printable(&text.to_string()));
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.due = Instant::now();
        self.show(format_args!(""));
    }
}
