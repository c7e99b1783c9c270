//! The rules of `docs/architecture.md` that the compiler does not hold.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use syn::visit::Visit;

type Module = Vec<String>;

/// Every path that a file names, in its imports and in its code.
#[derive(Default)]
struct Paths {
    named: Vec<Module>,
    /// Each name that it exports again, and the path behind that.
    exported: BTreeMap<String, Module>,
    /// How many inline modules deep the visitor is.
    depth: usize,
}

impl Paths {
    fn add(&mut self, mut path: Module) {
        let inner = path.iter().take(self.depth).take_while(|it| *it == "super");
        path.drain(..inner.count());
        self.named.push(path);
    }

    fn add_tree(&mut self, mut path: Module, tree: &syn::UseTree, is_public: bool) {
        let name = match tree {
            syn::UseTree::Path(it) => {
                path.push(it.ident.to_string());
                return self.add_tree(path, &it.tree, is_public);
            }
            syn::UseTree::Group(group) => {
                let each = |tree| self.add_tree(path.clone(), tree, is_public);
                return group.items.iter().for_each(each);
            }
            syn::UseTree::Name(it) => it.ident.to_string(),
            syn::UseTree::Rename(it) => it.ident.to_string(),
            syn::UseTree::Glob(_) => "*".into(),
        };
        path.push(name.clone());
        self.exported
            .extend(is_public.then(|| (name, path.clone())));
        self.add(path);
    }
}

impl Visit<'_> for Paths {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        let is_public = !matches!(item.vis, syn::Visibility::Inherited);
        self.add_tree(Vec::new(), &item.tree, is_public);
    }

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        self.depth += 1;
        syn::visit::visit_item_mod(self, item);
        self.depth -= 1;
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.add(
            path.segments
                .iter()
                .map(|it| it.ident.to_string())
                .collect(),
        );
        syn::visit::visit_path(self, path);
    }
}

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// Each source file's path beneath `src/`, and its text.
fn sources() -> BTreeMap<PathBuf, String> {
    let top = repository().join("src");
    let (mut folders, mut files) = (vec![top.clone()], BTreeMap::new());
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()) {
            match path.is_dir() {
                true => folders.push(path),
                false if path.ends_with("Cargo.toml") => {}
                false => drop(files.insert(
                    path.strip_prefix(&top).unwrap().into(),
                    fs::read_to_string(&path).unwrap(),
                )),
            }
        }
    }
    files
}

/// For each module, the modules whose items it names, through any re-export.
fn imports(sources: &BTreeMap<PathBuf, String>) -> BTreeMap<Module, BTreeSet<Module>> {
    let parse = |(file, text): (&PathBuf, &String)| {
        let names = file.with_extension("");
        let names = names.iter().map(|it| it.to_str().unwrap().to_owned());
        let mut paths = Paths::default();
        paths.visit_file(&syn::parse_file(text).unwrap());
        (
            names.filter(|it| it != "mod" && it != "lib").collect(),
            paths,
        )
    };
    let modules: BTreeMap<Module, Paths> = sources.iter().map(parse).collect();
    fn resolve(modules: &BTreeMap<Module, Paths>, mut at: Module, path: &[String]) -> Module {
        for name in path {
            let child = [&at[..], std::slice::from_ref(name)].concat();
            match name.as_str() {
                "crate" => at.truncate(1),
                "super" => drop(at.pop()),
                "self" => {}
                _ if modules.contains_key(&child) => at = child,
                _ => {
                    return match modules[&at].exported.get(name) {
                        Some(path) if path.len() > 1 => resolve(modules, at, path),
                        _ => at,
                    };
                }
            }
        }
        at
    }
    let targets = |(module, paths): (&Module, &Paths)| {
        let local = paths.named.iter().filter(|it| it.len() > 1);
        let found = local.map(|path| resolve(&modules, module.clone(), path));
        (module.clone(), found.filter(|it| it != module).collect())
    };
    modules.iter().map(targets).collect()
}

/// Each pair of sibling modules that import from each other, directly or through other siblings.
fn cycles(imports: &BTreeMap<Module, BTreeSet<Module>>) -> Vec<String> {
    let mut edges = BTreeSet::new();
    for (from, to) in imports
        .iter()
        .flat_map(|(from, all)| all.iter().map(move |to| (from, to)))
    {
        let shared = from.iter().zip(to).take_while(|(a, b)| a == b).count();
        if let (Some(from), Some(to)) = (from.get(..=shared), to.get(..=shared)) {
            edges.insert((from.join("::"), to.join("::")));
        }
    }
    let leads = |from: &String, goal: &String| {
        let mut reached = vec![from];
        while let Some((_, next)) = edges
            .iter()
            .find(|(a, b)| reached.contains(&a) && !reached.contains(&b))
        {
            reached.push(next);
        }
        reached.contains(&goal)
    };
    let back = edges.iter().filter(|(from, to)| leads(to, from));
    back.map(|(from, to)| format!("{from} -> {to}")).collect()
}

#[test]
fn a_crate_depends_only_on_those_above_it_in_the_manuals_table() {
    let manual = fs::read_to_string(repository().join("docs/architecture.md")).unwrap();
    let rows = manual.lines().filter_map(|it| it.strip_prefix("| `src/"));
    let order = Vec::from_iter(rows.map(|row| row.split_once("/`").unwrap().0));
    for entry in fs::read_dir(repository().join("src")).unwrap().flatten() {
        let name = entry.file_name().into_string().unwrap();
        let rank = order.iter().position(|it| *it == name);
        let rank = rank.unwrap_or_else(|| panic!("the table lacks src/{name}"));
        let manifest = fs::read_to_string(entry.path().join("Cargo.toml")).unwrap_or_default();
        for later in &order[rank..] {
            let dependency = format!("\n{later}.workspace");
            assert!(!manifest.contains(&dependency), "{name} depends on {later}");
        }
    }
}

#[test]
fn no_modules_import_from_each_other() {
    assert_eq!(cycles(&imports(&sources())), [""; 0]);
}

#[test]
fn a_cycle_is_seen_through_a_re_export_and_a_third_module() {
    let files = [
        ("top/lib.rs", "pub use a::A;"),
        ("top/a.rs", "use super::{b::B, d};"),
        ("top/b.rs", "fn b() { crate::c::c() }"),
        ("top/c.rs", "use super::A;"),
        ("top/d.rs", "mod tests { use super::a; }"),
    ];
    let sources = files.map(|(file, text)| (file.into(), text.into())).into();
    assert_eq!(
        cycles(&imports(&sources)),
        ["top::a -> top::b", "top::b -> top::c", "top::c -> top::a"]
    );
}

/// Each of these goes around a rule that the types otherwise keep.
#[test]
fn the_ways_around_a_rule_are_taken_only_where_they_must_be() {
    let allowed = [
        (
            "::unjudged(",
            "init/gvisor/container.rs init/gvisor/newborn.rs init/microvm/workload.rs runtime/backend/jail.rs runtime/plan/mod.rs runtime/plan/process.rs",
        ),
        (
            "Confined::from_record(",
            "policy/tests.rs runtime/store/record.rs",
        ),
        (
            "sys::process::clone(",
            "base/process/helper.rs base/process/job.rs",
        ),
        // A container's process that goes on in a sibling, the programs that run as workloads, and gVisor's init.
        ("sys::process::fork(", "runtime/backend/native/child.rs"),
        (
            "sys::process::plain_fork(",
            "evidence/doctor/canary.rs init/command.rs init/gvisor/nursery.rs init/mailbox.rs",
        ),
        // Only a sandbox's init has the signals that it takes for granted.
        ("sys::process::spawn(", "linux/enforce/program.rs"),
        ("program.spawn(", "init/command.rs"),
        // Any other process may have held a secret.
        (
            "declare_free_of_secrets(",
            "base/process/jail.rs base/process/job.rs init/lib.rs",
        ),
        // TLS and the async runtime stay out of the `stockade` binary.
        ("gateway::main(", "bin/stockade-gateway.rs"),
        ("pull::main(", "bin/stockade-pull.rs"),
        ("setns(&", "linux/enforce/namespaces.rs"),
        ("\"container not running", "base/error/cause.rs"),
    ];
    let sources = sources();
    for (words, files) in allowed {
        let found = sources.iter().filter(|(_, text)| text.contains(words));
        let found: Vec<&str> = found.map(|(file, _)| file.to_str().unwrap()).collect();
        assert_eq!(found.join(" "), files, "{words}");
    }
}
