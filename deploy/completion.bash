# Bash completion for gradkv and gradkvd. It reads their help, so it is as new as they are.
# Where it has nothing to offer, bash completes file names.

_gradkv_flags() {
    "$@" --help 2>/dev/null | sed -n 's/^ \{2,6\}\(-., \)\?\(--[a-z0-9-]*\).*/\2/p'
}

_gradkv_commands() {
    "$1" --help 2>/dev/null | sed -n '/^Commands:/,/^$/s/^  \([a-z-]\+\).*/\1/p'
}

_gradkv() {
    local program=$1 word=$2 previous=$3 choices=
    if [[ " ${COMP_WORDS[*]:0:COMP_CWORD} " == *" -- "* ]]; then
        return
    elif ((COMP_CWORD == 1)) || [[ $previous == help ]]; then
        choices="$(_gradkv_commands "$program") --help --version"
    elif [[ $previous == -o ]]; then
        choices=$("$program" help options 2>/dev/null | sed -n 's/^  \([a-z0-9_]\+\).*/\1=/p')
        compopt -o nospace 2>/dev/null
    elif [[ $previous == --mode ]]; then
        choices='ps hybrid allreduce'
    elif [[ $word == -* ]]; then
        choices=$(_gradkv_flags "$program" "${COMP_WORDS[1]}")
    elif [[ ${COMP_WORDS[1]} == servers && ! " ${COMP_WORDS[*]:2:COMP_CWORD-2} " =~ \ (add|remove|wait)\  ]]; then
        choices='add remove wait'
    fi
    mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}

_gradkvd() {
    local program=$1 word=$2 previous=$3 choices=
    case $previous in
    --sum) choices='auto simd blas scalar' ;;
    --shared-memory) choices='auto off' ;;
    --log) choices='off error warn info debug' ;;
    *) [[ $word == -* ]] && choices=$(_gradkv_flags "$program") ;;
    esac
    mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}

complete -o default -F _gradkv gradkv
complete -o default -F _gradkvd gradkvd
