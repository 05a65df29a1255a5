#include "core/size.h"

#include "glue.h"

const char *dp_python_parse_size(const char *text, size_t *bytes, double *percent)
{
    dp_size size = {0};
    const char *problem = dp_size_parse(text, &size);
    *bytes = size.bytes;
    *percent = size.percent;
    return problem;
}
