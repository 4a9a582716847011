"""The four stages. Each says what it is (`spec`), checks its inputs (`prepare`) and does its work (`run`)."""
