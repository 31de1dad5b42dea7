//! The file's text, and problems that point into it.

use std::ops::Range;
use std::path::PathBuf;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use toml::Spanned;

pub struct Source {
    pub path: PathBuf,
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub span: Range<usize>,
    pub message: String,
}

impl Problem {
    pub fn at<T>(setting: &Spanned<T>, message: impl Into<String>) -> Problem {
        Problem { span: setting.span(), message: message.into() }
    }
}

impl From<toml::de::Error> for Problem {
    fn from(error: toml::de::Error) -> Problem {
        let message = error.message().replace("unknown field", "unknown setting");
        Problem {
            span: error.span().unwrap_or_default(),
            message: message.replace("missing field", "missing setting"),
        }
    }
}

impl Source {
    /// The message over the line that it is about.
    pub fn render(&self, problem: &Problem) -> String {
        let path = self.path.display().to_string();
        if problem.span == (0..0) {
            return format!("error: {path}: {}", problem.message);
        }
        let text: String = self.text.split_inclusive('\n').map(mask_secret).collect();
        let snippet = Snippet::source(&text)
            .path(&path)
            .annotation(AnnotationKind::Primary.span(problem.span.clone()));
        Renderer::plain().render(&[Level::ERROR.primary_title(&problem.message).element(snippet)])
    }
}

/// Errors end up in logs. The mask keeps the line's length, so that spans still hold.
fn mask_secret(line: &str) -> String {
    let after_scheme = line.find("://").map(|at| at + 3);
    let is_password = |at: &usize| {
        line[..*at]
            .rsplit([',', '{'])
            .next()
            .is_some_and(|name| name.to_ascii_lowercase().contains("pas") && !name.contains('"'))
    };
    let secret = if let Some(at) = line.match_indices('=').map(|(at, _)| at).find(is_password) {
        Some(at + 1)
    } else {
        after_scheme.filter(|_| line.contains('@') || line.contains("password="))
    };
    let (shown, hidden) = line.split_at(secret.unwrap_or(line.len()));
    let kept = |byte: u8| byte.is_ascii_whitespace() || byte == b'"';
    let mask = hidden.bytes().map(|byte| if kept(byte) { char::from(byte) } else { '*' });
    shown.chars().chain(mask).collect()
}
