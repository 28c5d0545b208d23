//! Servers on loopback for the unit tests. They are the scripts of `tests/support`.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

/// A script that prints its port and serves until its standard input closes.
pub(crate) struct Server {
    process: Child,
    pub(crate) port: String,
}

impl Server {
    pub(crate) fn start(script: &str, arguments: &[&str]) -> Self {
        let project = Path::new(env!("CARGO_MANIFEST_DIR"));
        let mut python = project.join(".venv/bin/python");
        if !python.exists() {
            python = "python3".into();
        }
        let mut process = Command::new(python)
            .arg(project.join("tests/support").join(script))
            .args(arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let first_line = BufReader::new(process.stdout.take().unwrap())
            .lines()
            .next();
        let port = first_line
            .expect("no server; has contrib/check been run?")
            .unwrap();
        Self { process, port }
    }

    /// What an S3 client needs to reach it.
    pub(crate) fn variables(&self) -> Vec<(String, String)> {
        let endpoint = format!("http://127.0.0.1:{}", self.port);
        let variables = [
            ("AWS_ENDPOINT_URL", &*endpoint),
            ("AWS_ALLOW_HTTP", "true"),
            ("AWS_REGION", "us-east-1"),
            ("AWS_ACCESS_KEY_ID", "test-key-id"),
            ("AWS_SECRET_ACCESS_KEY", "test-secret-key"),
            // A busy machine must not look like a server that is out of reach.
            ("SLICEFS_REQUEST_TIMEOUT", "1200"),
            ("SLICEFS_RETRY_TIME", "120"),
        ];
        variables
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .into()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Waiting closes its standard input.
        let _ = self.process.wait();
    }
}
