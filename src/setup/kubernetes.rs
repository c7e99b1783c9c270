//! Stockade's RuntimeClasses and admission policy, in a file of manifests.

use crate::error::{Result, bail};

/// Nothing reads this by itself: it is for `kubectl apply`.
pub const DEFAULT_FILE: &str = "/etc/stockade/kubernetes.yaml";

const RUNTIME_CLASSES: &str = include_str!("../../integration/kubernetes/runtime-classes.yaml");
const ADMISSION_POLICY: &str = include_str!("../../integration/kubernetes/admission-policy.yaml");

const BEGIN: &str = "# Begin of what `stockade setup kubernetes` manages.";
const END: &str = "# End of what `stockade setup kubernetes` manages.";

/// Replaces the text between the two marker lines, or appends it. Other manifests stay as they are.
pub fn merge(existing: &str) -> Result<String> {
    // The closing separator keeps whatever follows out of the last object.
    let block = format!("{BEGIN}\n---\n{RUNTIME_CLASSES}---\n{ADMISSION_POLICY}---\n{END}");
    let marked = existing
        .split_once(BEGIN)
        .and_then(|(before, rest)| Some((before, rest.split_once(END)?.1)));
    match marked {
        Some((before, after)) => Ok(format!("{before}{block}{after}")),
        None if existing.contains(BEGIN) => bail!("the line \"{END}\" is missing"),
        None if existing.contains(END) => bail!("the line \"{BEGIN}\" is missing"),
        None if existing.is_empty() || existing.ends_with('\n') => {
            Ok(format!("{existing}{block}\n"))
        }
        None => Ok(format!("{existing}\n{block}\n")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_block_is_replaced_and_the_manifests_around_it_stay() {
        let old = format!("kind: Namespace\n{BEGIN}\nkind: Stale\n{END}\nkind: Pod\n");
        let new = merge(&old).unwrap();
        let block = merge("").unwrap();
        assert_eq!(new, format!("kind: Namespace\n{block}kind: Pod\n"));
        assert_eq!(merge(&new).unwrap(), new);
    }

    #[test]
    fn the_block_is_appended_on_a_line_of_its_own() {
        let block = merge("").unwrap();
        assert_eq!(merge("kind: Pod").unwrap(), format!("kind: Pod\n{block}"));
    }

    #[test]
    fn a_block_that_lost_a_marker_is_an_error() {
        for (kept, lost) in [(BEGIN, END), (END, BEGIN)] {
            assert!(merge(kept).unwrap_err().to_string().contains(lost));
        }
    }
}
