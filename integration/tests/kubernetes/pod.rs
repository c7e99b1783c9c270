//! A pod on the rig's one node.

use std::sync::{PoisonError, RwLock, RwLockReadGuard};

use serde_json::{Value, json};

use crate::kubectl;
use crate::rig::{self, BUSYBOX, Cmd};

/// A busybox container that runs `script`, with the fields of `more` besides.
pub fn container(name: &str, script: &str, mut more: Value) -> Value {
    more["name"] = name.into();
    more["image"] = BUSYBOX.into();
    more["imagePullPolicy"] = "Never".into();
    more["command"] = json!(["sh", "-c", script.replace('$', "$$")]);
    more
}

/// A pod of the handler's class with `spec`.
pub fn manifest(handler: impl ToString, mut spec: Value) -> Value {
    spec["runtimeClassName"] = handler.to_string().into();
    spec["nodeName"] = "testnode".into();
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": rig::unique("pod")}, "spec": spec})
}

/// Each pod holds this for reading. A test that breaks the node takes it for writing.
pub static NODE: RwLock<()> = RwLock::new(());

/// Deleted when dropped.
pub struct Pod {
    pub name: String,
    node: Option<RwLockReadGuard<'static, ()>>,
}

impl Pod {
    pub fn create(manifest: &Value) -> Self {
        let node = NODE.read().unwrap_or_else(PoisonError::into_inner);
        let mut pod = Self::create_unguarded(manifest);
        pod.node = Some(node);
        pod
    }

    /// For a test that already holds [`NODE`].
    pub fn create_unguarded(manifest: &Value) -> Self {
        kubectl("create --filename -")
            .input(manifest.to_string())
            .ok();
        let name = manifest["metadata"]["name"].as_str().unwrap().to_owned();
        Self { name, node: None }
    }

    /// Waits until `kubectl get` shows `wanted` at the JSONPath.
    #[track_caller]
    pub fn await_field(&self, path: &str, wanted: &str) {
        let wait = kubectl(format!("wait --timeout 150s pod/{}", self.name));
        let outcome = wait
            .arg(format!("--for=jsonpath={{{path}}}={wanted}"))
            .run();
        assert!(
            outcome.code == 0,
            "{outcome}\n{}",
            self.kubectl("describe pod").ok()
        );
    }

    #[track_caller]
    pub fn await_ready(&self) {
        self.await_field(r#".status.conditions[?(@.type=="Ready")].status"#, "True");
    }

    #[track_caller]
    pub fn await_log(&self, container: &str, wanted: &str) -> String {
        rig::await_text(wanted, || {
            let logs = self
                .kubectl("logs")
                .words("--container")
                .arg(container)
                .run();
            logs.stdout + &logs.stderr
        })
    }

    /// Waits for an event of the pod that holds `wanted`, and returns all their messages.
    #[track_caller]
    pub fn await_event(&self, wanted: &str) -> String {
        let events = kubectl("get events --output jsonpath={.items[*].message} --field-selector");
        let events = events.arg(format!("involvedObject.name={}", self.name));
        rig::await_text(wanted, || events.ok())
    }

    pub fn field(&self, path: &str) -> String {
        self.kubectl("get pod")
            .arg(format!("--output=jsonpath={{{path}}}"))
            .ok()
    }

    pub fn exec(&self, container: &str, script: &str) -> Cmd {
        self.kubectl("exec")
            .words(format!("--container {container} --"))
            .sh(script)
    }

    /// `kubectl WORDS NAME`
    pub fn kubectl(&self, words: &str) -> Cmd {
        kubectl(words).arg(&self.name)
    }
}

impl Drop for Pod {
    fn drop(&mut self) {
        let deletion = self
            .kubectl("delete pod --ignore-not-found --now --wait=false")
            .run();
        assert!(deletion.code == 0 || std::thread::panicking(), "{deletion}");
    }
}
