// What the JUnit and HTML forms of a report share.
#pragma once

#include <string>
#include <string_view>

namespace karat {

/// `text` as it may stand in XML or HTML, between tags or in quotes. A byte that neither allows becomes `?`.
std::string escape(std::string_view text);

}  // namespace karat
