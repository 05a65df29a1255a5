#include "commands/commands.h"
#include <string.h>

static bool takes_file(const flag *f)
{
    return f->value && strcmp(f->value, "FILE") == 0;
}

/* The words that a flag's value can be, or NULL. */
static const char *choices_of(const flag *f, char words[64])
{
    if (f->value && (strcmp(f->value, "DEVICE") == 0 || strcmp(f->value, "SCOPE") == 0))
        return *f->value == 'D' ? "gpu:0 sim:0 cpu pinned" : "gpu:0 host pinned";
    if (!f->value || !strchr(f->value, '|'))
        return NULL;
    snprintf(words, 64, "%s", f->value);
    for (char *bar; (bar = strchr(words, '|'));)
        *bar = ' ';
    return words;
}

static const char *operand_words(const command *cmd)
{
    if (cmd->takes_pid)
        return "$(devpool stats 2>/dev/null | sed -En '/^ *PID +(DEVICE|SCOPE)/,/^$/s/^ *([0-9]+) "
               ".*/\\1/p' | sort -u)";
    return cmd == &completion_command ? "bash zsh" : NULL;
}

/* Offers programs where the first operand goes, and leaves its arguments to the shell. */
static void print_bash_program(const command *cmd)
{
    fputs("        *)\n"
          "            local at=2\n"
          "            while ((at < COMP_CWORD)) && [[ ${COMP_WORDS[at]} == -* ]]; do\n"
          "                [[ ${COMP_WORDS[at + 1]} != = ]] || ((at += 2))\n"
          "                case ${COMP_WORDS[at++]} in",
          stdout);
    for (const flag *f = cmd->flags; f && f < cmd->flags + cmd->flag_count; f++)
        if (f->value)
            printf(" --%s) ((at++)) ;;", f->name);
    puts(" esac\n"
         "            done\n"
         "            if ((at < COMP_CWORD)); then\n"
         "                flags=\n"
         "            elif [[ $word != [-./]* ]]; then\n"
         "                mapfile -t COMPREPLY < <(compgen -c -- \"$word\")\n"
         "                return\n"
         "            fi ;;");
}

static void print_bash_case(const command *cmd)
{
    char words[64];
    printf("    %s)\n        flags='--help", cmd->name);
    for (int i = 0; i < cmd->flag_count; i++)
        printf(" --%s", cmd->flags[i].name);
    puts("'\n        case $previous in");
    for (const flag *f = cmd->flags; f && f < cmd->flags + cmd->flag_count; f++) {
        if (takes_file(f))
            printf("        --%s) ;;\n", f->name);
        else if (f->value && !f->implied)
            printf("        --%s) words='%s' ;;\n", f->name,
                   choices_of(f, words) ? choices_of(f, words) : "");
    }
    if (cmd->takes_program)
        print_bash_program(cmd);
    if (operand_words(cmd))
        printf("        *) [[ $word == -* ]] || words=\"%s\" ;;\n", operand_words(cmd));
    puts("        esac ;;");
}

static void print_bash(void)
{
    fputs("_devpool() {\n"
          "    local word=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]}\n"
          "    local words= flags='--help --version' name=${COMP_WORDS[1]}\n"
          "    ((COMP_CWORD > 1)) || name=help\n"
          "    case $name in\n    help) words='",
          stdout);
    for (const command *const *cmd = commands; *cmd; cmd++)
        printf("%s ", (*cmd)->name);
    puts("help' ;;");
    for (const command *const *cmd = commands; *cmd; cmd++)
        print_bash_case(*cmd);
    puts("    esac\n"
         "    [[ $word != -* ]] || words=$flags\n"
         "    mapfile -t COMPREPLY < <(compgen -W \"$words\" -- \"$word\")\n"
         "}\ncomplete -o default -F _devpool devpool");
}

/* Inside single quotes, and safe in a specification of _arguments. */
static void print_zsh_text(const char *text)
{
    for (; *text; text++) {
        if (*text == '\'')
            fputs("'\\''", stdout);
        else
            printf(strchr("[]:\\", *text) ? "\\%c" : "%c", *text);
    }
}

static void print_zsh_case(const command *cmd)
{
    char words[64];
    printf("%s) _arguments '--help[show help]'", cmd->name);
    for (const flag *f = cmd->flags; f && f < cmd->flags + cmd->flag_count; f++) {
        printf(" \\\n    '--%s%s[", f->name, f->implied ? "=-" : f->value ? "=" : "");
        print_zsh_text(f->help);
        printf("]%s", f->implied ? ":" : "");
        if (takes_file(f)) {
            fputs(":file:_files", stdout);
        } else if (f->value) {
            printf(":%s:(", f->value);
            print_zsh_text(choices_of(f, words) ? choices_of(f, words) : "");
            putchar(')');
        }
        putchar('\'');
    }
    if (cmd->takes_program)
        fputs(" '*::program:_normal'", stdout);
    else if (cmd->operands)
        printf(" '*:operand:%s'", cmd->takes_pid               ? "_pids"
                                  : cmd == &completion_command ? "(bash zsh)"
                                                               : "_files");
    puts(" ;;");
}

static void print_zsh(void)
{
    puts("#compdef devpool\nif ((CURRENT == 2)) || [[ $words[2] == help ]]; then\n"
         "    local -a names=(");
    for (const command *const *cmd = commands; *cmd; cmd++) {
        printf("        '%s:", (*cmd)->name);
        print_zsh_text((*cmd)->summary);
        puts("'");
    }
    puts("    )\n    _describe command names\n    return\nfi\n"
         "shift words\n((CURRENT--))\ncase $words[1] in");
    for (const command *const *cmd = commands; *cmd; cmd++)
        print_zsh_case(*cmd);
    puts("esac");
}

static int run(const arguments *args)
{
    if (strcmp(args->operands[0], "bash") == 0)
        print_bash();
    else if (strcmp(args->operands[0], "zsh") == 0)
        print_zsh();
    else
        return usage_error(args->command, "the shell is bash or zsh, not '%s'", args->operands[0]);
    return EXIT_OK;
}

const command completion_command = {
    .name = "completion",
    .summary = "Print the completion script for bash or zsh",
    .details = "'make install' puts both where the shells look. Otherwise:\n\n"
               "  source <(devpool completion bash)",
    .operands = "SHELL",
    .min_operands = 1,
    .max_operands = 1,
    .run = run,
};
