//! A producer's error, on its way to the consumer.

use std::io;

use datafusion::arrow::error::ArrowError;
use datafusion::common::{Column, SchemaError, TableReference};
use datafusion::error::DataFusionError;
use datafusion::object_store;
#[cfg(feature = "parquet")]
use datafusion::parquet::errors::ParquetError;
use serde::{Deserialize, Serialize};

/// An error's root, and the contexts around it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Failure {
    /// One that the consumer does not know is taken as `External`.
    kind: String,
    /// The kind of an I/O error, or the path of a missing object.
    detail: String,
    text: String,
    /// The outermost first.
    contexts: Vec<String>,
    /// Those that a schema error names, each as the parts of its qualifier and then its name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    columns: Vec<Vec<String>>,
}

/// Both directions for the variants of `$error` that hold only a text, named `$prefix` and their name.
macro_rules! variants {
    ($error:ident, $prefix:literal, $name:ident, $make:ident: $($variant:ident)+) => {
        fn $name(error: &$error) -> Option<(&'static str, String)> {
            match error {
                $($error::$variant(text) => Some((concat!($prefix, stringify!($variant)), text.clone())),)+
                _ => None,
            }
        }

        fn $make(kind: &str, text: &str) -> Option<$error> {
            match kind {
                $(concat!($prefix, stringify!($variant)) => Some($error::$variant(text.into())),)+
                _ => None,
            }
        }
    };
}

variants!(DataFusionError, "", name_engine, make_engine:
    NotImplemented Internal Plan Configuration Execution ResourcesExhausted Substrait Ffi);
variants!(ArrowError, "Arrow.", name_arrow, make_arrow:
    NotYetImplemented CastError MemoryError ParseError SchemaError ComputeError ArithmeticOverflow
    CsvError JsonError AvroError IpcError InvalidArgumentError ParquetError CDataInterface);
#[cfg(feature = "parquet")]
variants!(ParquetError, "Parquet.", name_parquet, make_parquet: General NYI EOF ArrowError);

fn name_schema(error: &SchemaError) -> (&'static str, Vec<Vec<String>>) {
    let parts = |qualifier: Option<&TableReference>, name: &String| {
        qualifier.into_iter().flat_map(TableReference::to_vec).chain([name.clone()]).collect()
    };
    let column = |column: &Column| parts(column.relation.as_ref(), &column.name);
    match error {
        SchemaError::AmbiguousReference { field } => ("Schema.Ambiguous", vec![column(field)]),
        SchemaError::DuplicateQualifiedField { qualifier, name } => {
            ("Schema.Duplicate", vec![parts(Some(qualifier), name)])
        }
        SchemaError::DuplicateUnqualifiedField { name } => {
            ("Schema.Duplicate", vec![parts(None, name)])
        }
        SchemaError::FieldNotFound { field, valid_fields } => {
            ("Schema.NotFound", [&**field].into_iter().chain(valid_fields).map(column).collect())
        }
    }
}

fn make_schema(kind: &str, columns: &[Vec<String>]) -> Option<SchemaError> {
    let mut columns = columns.iter().map(|parts| {
        let (name, qualifier) = parts.split_last()?;
        let qualifier = match qualifier {
            [] => None,
            [table] => Some(TableReference::bare(&**table)),
            [schema, table] => Some(TableReference::partial(&**schema, &**table)),
            [catalog, schema, table] => Some(TableReference::full(&**catalog, &**schema, &**table)),
            _ => return None,
        };
        Some(Column::new(qualifier, name))
    });
    Some(match (kind, columns.next()??) {
        ("Schema.Ambiguous", field) => SchemaError::AmbiguousReference { field: field.into() },
        ("Schema.Duplicate", Column { relation: Some(qualifier), name, .. }) => {
            SchemaError::DuplicateQualifiedField { qualifier: qualifier.into(), name }
        }
        ("Schema.Duplicate", Column { name, .. }) => {
            SchemaError::DuplicateUnqualifiedField { name }
        }
        ("Schema.NotFound", field) => SchemaError::FieldNotFound {
            field: field.into(),
            valid_fields: columns.collect::<Option<_>>()?,
        },
        _ => return None,
    })
}

const IO_KINDS: [io::ErrorKind; 16] = {
    use io::ErrorKind::*;
    [
        NotFound,
        PermissionDenied,
        ConnectionRefused,
        ConnectionReset,
        ConnectionAborted,
        BrokenPipe,
        AlreadyExists,
        InvalidInput,
        InvalidData,
        TimedOut,
        StorageFull,
        QuotaExceeded,
        Interrupted,
        Unsupported,
        UnexpectedEof,
        OutOfMemory,
    ]
};

impl From<&DataFusionError> for Failure {
    fn from(error: &DataFusionError) -> Self {
        let (mut contexts, mut root) = (Vec::new(), error);
        while let Some(inner) = wrapped(root) {
            if let DataFusionError::Context(context, _) = root {
                contexts.push(context.clone());
            }
            root = inner;
        }
        let (mut detail, mut columns) = (String::new(), Vec::new());
        let (kind, text) = match root {
            DataFusionError::ArrowError(error, _) => match &**error {
                ArrowError::DivideByZero => ("Arrow.DivideByZero", error.to_string()),
                ArrowError::ExternalError(source) => ("Arrow", source.to_string()),
                error => name_arrow(error).unwrap_or_else(|| ("Arrow", error.to_string())),
            },
            #[cfg(feature = "parquet")]
            DataFusionError::ParquetError(error) => match &**error {
                ParquetError::External(source) => ("Parquet", source.to_string()),
                error => name_parquet(error).unwrap_or_else(|| ("Parquet", error.to_string())),
            },
            DataFusionError::ObjectStore(error) => match &**error {
                object_store::Error::NotFound { path, source } => {
                    detail.clone_from(path);
                    ("ObjectStore.NotFound", source.to_string())
                }
                error => ("ObjectStore", error.to_string()),
            },
            DataFusionError::IoError(error) => {
                detail = format!("{:?}", error.kind());
                ("Io", error.to_string())
            }
            DataFusionError::SchemaError(error, _) => {
                let kind;
                (kind, columns) = name_schema(error);
                (kind, error.to_string())
            }
            DataFusionError::External(source) => ("External", source.to_string()),
            error => name_engine(error).unwrap_or_else(|| ("External", error.to_string())),
        };
        Self { kind: kind.into(), detail, text, contexts, columns }
    }
}

fn wrapped(error: &DataFusionError) -> Option<&DataFusionError> {
    match error {
        DataFusionError::Context(_, inner) | DataFusionError::Diagnostic(_, inner) => Some(inner),
        DataFusionError::Shared(inner) => Some(inner),
        DataFusionError::Collection(errors) => errors.first(),
        error => Some(error.find_root()).filter(|root| !std::ptr::eq(*root, error)),
    }
}

/// More are dropped, since an error is displayed and freed by recursion.
const MOST_CONTEXTS: usize = 64;

impl From<Failure> for DataFusionError {
    fn from(Failure { kind, detail, text, contexts, columns }: Failure) -> Self {
        let arrow = |error| Self::ArrowError(Box::new(error), None);
        let schema = |error| Self::SchemaError(Box::new(error), Box::default());
        let store = |error| Self::ObjectStore(Box::new(error));
        let exact = make_engine(&kind, &text).or_else(|| make_arrow(&kind, &text).map(arrow));
        let exact = exact.or_else(|| make_schema(&kind, &columns).map(schema));
        #[cfg(feature = "parquet")]
        let exact = exact.or_else(|| make_parquet(&kind, &text).map(Self::from));
        let root = exact.unwrap_or_else(|| match kind.as_str() {
            "Arrow.DivideByZero" => arrow(ArrowError::DivideByZero),
            "Arrow" => arrow(ArrowError::ExternalError(text.into())),
            #[cfg(feature = "parquet")]
            "Parquet" => ParquetError::External(text.into()).into(),
            "ObjectStore.NotFound" => {
                store(object_store::Error::NotFound { path: detail, source: text.into() })
            }
            "ObjectStore" => {
                store(object_store::Error::Generic { store: "remote", source: text.into() })
            }
            "Io" => {
                let kind = IO_KINDS.into_iter().find(|kind| format!("{kind:?}") == detail);
                Self::IoError(io::Error::new(kind.unwrap_or(io::ErrorKind::Other), text))
            }
            _ => Self::External(text.into()),
        });
        contexts.into_iter().take(MOST_CONTEXTS).rev().fold(root, Self::context)
    }
}

#[cfg(test)]
mod tests {
    use std::mem::discriminant;
    use std::sync::Arc;

    use ucx_comm::Message;

    use super::*;

    fn sent(error: &DataFusionError) -> DataFusionError {
        Message::new(&Failure::from(error)).unwrap().header::<Failure>().unwrap().into()
    }

    #[test]
    fn an_error_keeps_its_kind_and_text() {
        let missing = object_store::Error::NotFound { path: "a/b".into(), source: "gone".into() };
        let shared = Arc::new(DataFusionError::Plan("p".into()).context("inner"));
        let errors = [
            DataFusionError::Internal("i".into()),
            DataFusionError::ResourcesExhausted("long ".repeat(1000)),
            DataFusionError::Shared(shared).context("outer"),
            DataFusionError::External("e".into()),
            DataFusionError::IoError(io::Error::new(io::ErrorKind::StorageFull, "full")),
            ArrowError::DivideByZero.into(),
            ArrowError::CastError("c".into()).into(),
            missing.into(),
            #[cfg(feature = "parquet")]
            ParquetError::EOF("short".into()).into(),
        ];
        for error in errors {
            let arrived = sent(&error);
            assert_eq!(arrived.strip_backtrace(), error.strip_backtrace());
            assert_eq!(discriminant(arrived.find_root()), discriminant(error.find_root()));
        }
        let arrived = sent(&io::Error::from(io::ErrorKind::TimedOut).into());
        assert!(
            matches!(arrived, DataFusionError::IoError(e) if e.kind() == io::ErrorKind::TimedOut)
        );
    }

    #[test]
    fn a_schema_error_keeps_its_columns() {
        let column = |qualifier: Option<TableReference>| Column::new(qualifier, "A.b");
        let table = TableReference::bare("T.u");
        let qualifiers =
            [table.clone(), TableReference::partial("s", "t"), TableReference::full("c", "s", "t")];
        for error in [
            SchemaError::AmbiguousReference { field: column(Some(table.clone())).into() },
            SchemaError::DuplicateQualifiedField { qualifier: table.into(), name: "n".into() },
            SchemaError::DuplicateUnqualifiedField { name: "n".into() },
            SchemaError::FieldNotFound {
                field: column(None).into(),
                valid_fields: qualifiers.map(Some).map(column).into(),
            },
        ] {
            let error = DataFusionError::SchemaError(error.into(), Box::default());
            assert_eq!(format!("{:?}", sent(&error)), format!("{error:?}"));
        }
    }

    #[test]
    fn a_schema_error_with_malformed_columns_keeps_its_text() {
        for columns in [vec![], vec![vec![]], vec![vec![String::new(); 5]]] {
            let error = DataFusionError::External("t".into());
            let failure =
                Failure { kind: "Schema.NotFound".into(), columns, ..Failure::from(&error) };
            assert_eq!(DataFusionError::from(failure).to_string(), error.to_string());
        }
    }

    #[test]
    fn version_1_is_frozen_and_an_unknown_kind_keeps_its_text() {
        let header = b"\x84\xa4kind\xa3New\xa6detail\xa0\xa4text\xa1t\xa8contexts\x91\xa1c";
        let failure = Message::from_raw_header(&header[..]).header::<Failure>().unwrap();
        assert_eq!(DataFusionError::from(failure).to_string(), "c\ncaused by\nExternal error: t");
    }
}
