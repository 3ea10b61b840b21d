import extension from "../vscode-extension/eslint.config.mjs";

export default [...extension, { languageOptions: { parserOptions: { tsconfigRootDir: import.meta.dirname } } }];
